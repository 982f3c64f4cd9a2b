package dev.podherd.client;

import dev.podherd.v1.Fault;
import dev.podherd.v1.TaskState;
import dev.podherd.v1.Transition;
import java.util.List;

/** What a state or a history means, for tasks and Jobs alike. */
final class States {
  private States() {}

  static boolean isTerminal(TaskState state) {
    switch (state) {
      case TASK_STATE_SUCCEEDED:
      case TASK_STATE_FAILED:
      case TASK_STATE_KILLED:
      case TASK_STATE_LOST:
        return true;
      default:
        return false;
    }
  }

  static boolean isFailure(TaskState state, Fault fault) {
    return isTerminal(state)
        && state != TaskState.TASK_STATE_SUCCEEDED
        && fault != Fault.FAULT_NONE;
  }

  /** Such as RUNNING, or the number of a state that these stubs don't know. */
  static String name(int number) {
    TaskState state = TaskState.forNumber(number);
    return state == null ? "in state " + number : state.name().replace("TASK_STATE_", "");
  }

  static long creationSecond(List<Transition> history) {
    return history.isEmpty() ? 0 : history.get(0).getTime().getSeconds();
  }
}
