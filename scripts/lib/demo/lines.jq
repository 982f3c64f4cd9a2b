# One readable line for a stream's message; none for a heartbeat.

def word: sub("^(TASK_STATE|CONTAINER_STATE|SIDECAR_STEP|DRAIN_STEP)_"; "");
def column: . + " " * ([11 - length, 0] | max);
def container: "\(.name) \(.state // "unreported" | word | ascii_downcase)";

if .task then
  .task | [(.state | word | column), .podName, .reason, (.containers | values | "(\(map(container) | join(", ")))")]
elif .step then
  [(.step | word | column), (.container // .podName | values + ":"), .message]
elif .synced then
  ["synced"]
elif .closed then
  [if .closed.status == 0 then "OK" else .closed.error end]
else
  empty
end
| map(values) | join(" ")
