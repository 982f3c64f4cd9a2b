package dev.podherd.client;

import com.google.protobuf.Any;
import com.google.protobuf.InvalidProtocolBufferException;
import com.google.rpc.ErrorInfo;
import io.grpc.Status;
import io.grpc.protobuf.StatusProto;

/** Why a call failed. */
public final class PodherdException extends RuntimeException {
  private static final long serialVersionUID = 1L;

  private final Status.Code code;
  private final String reason;

  PodherdException(Status status, String reason) {
    super(describe(status), status.getCause());
    this.code = status.getCode();
    this.reason = reason;
  }

  static PodherdException from(Throwable error) {
    return new PodherdException(Status.fromThrowable(error), reasonOf(error));
  }

  /** The gRPC code. */
  public Status.Code code() {
    return code;
  }

  /** podherd's stable name for the error, such as {@code TASK_NOT_FOUND}; else empty. */
  public String reason() {
    return reason;
  }

  /** Whether the fault lies with the moment, not the request. Proxies give most of these. */
  boolean isTransient() {
    switch (code) {
      case UNAVAILABLE:
      case DEADLINE_EXCEEDED:
      case RESOURCE_EXHAUSTED:
      case ABORTED:
      case CANCELLED:
      case INTERNAL:
      case UNKNOWN:
        return true;
      default:
        return false;
    }
  }

  private static String describe(Status status) {
    StringBuilder text = new StringBuilder(status.getCode().name());
    if (status.getDescription() != null) {
      text.append(": ").append(status.getDescription());
    }
    // The transport says only "io exception", and leaves the rest to the cause.
    if (status.getCause() != null) {
      text.append(" (").append(status.getCause()).append(')');
    }
    return text.toString();
  }

  private static String reasonOf(Throwable error) {
    try {
      com.google.rpc.Status status = StatusProto.fromThrowable(error);
      if (status != null) {
        for (Any detail : status.getDetailsList()) {
          if (detail.is(ErrorInfo.class)) {
            return detail.unpack(ErrorInfo.class).getReason();
          }
        }
      }
      return "";
    } catch (InvalidProtocolBufferException | IllegalArgumentException garbled) {
      return "";
    }
  }
}
