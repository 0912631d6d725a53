# Opt-ins: docker compose -f compose.yaml -f privileges.yaml up
services:
  # SYS_PTRACE lets py-spy read a rank that is stopped or holds the GIL. KILL lets STALLSCOPE_ON_HANG end a vLLM of any
  # UID. Both work only for root, and only on processes that the sidecar can see.
  stallscope:
    pid: host
    user: "0"
    cap_add: [SYS_PTRACE, KILL]

  # py-spy reads native frames only within one PID namespace. With the host's, neither container depends on the other,
  # but vLLM can see the host's processes. Without these two lines, you lose only the native frames.
  vllm:
    pid: host
