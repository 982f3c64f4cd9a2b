package dev.podherd.client;

import static dev.podherd.v1.Fault.*;
import static dev.podherd.v1.TaskState.*;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import org.junit.jupiter.api.Test;

class StatesTest {
  @Test
  void aBadEndingIsAFailureUnlessItIsNobodysFault() {
    assertTrue(States.isFailure(TASK_STATE_FAILED, FAULT_USER));
    assertTrue(States.isFailure(TASK_STATE_KILLED, FAULT_INFRASTRUCTURE));
    assertTrue(States.isFailure(TASK_STATE_LOST, FAULT_UNKNOWN));
    assertFalse(States.isFailure(TASK_STATE_KILLED, FAULT_NONE));
    assertFalse(States.isFailure(TASK_STATE_SUCCEEDED, FAULT_UNSPECIFIED));
    assertFalse(States.isFailure(TASK_STATE_RUNNING, FAULT_UNSPECIFIED));
  }
}
