# A task whose sidecar outlives it. The demo fills in IMAGE.
apiVersion: v1
kind: Pod
metadata:
  name: report
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 5
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 65534
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: main
      image: IMAGE
      command: [sleep, "3"]
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    # A stand-in, not Istio: it listens on loopback only and exits 0 on POST /quitquitquit.
    - name: istio-proxy
      image: IMAGE
      securityContext: *unprivileged
      command:
        - sh
        - -ec
        - |
          trap 'exit 143' TERM
          cat >/tmp/answer <<'SH'
          #!/bin/sh
          read -r method path _
          while read -r header && [ ${#header} -gt 1 ]; do :; done
          if [ "$method $path" = "POST /quitquitquit" ]; then
            printf 'HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n'
            touch /tmp/quit
          else
            printf 'HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n'
          fi
          SH
          # busybox is built with one of two netcats, which take the address differently.
          address=127.0.0.1
          if nc --help 2>&1 | grep -q -e '-s ADDR'; then address="-s $address"; fi
          chmod +x /tmp/answer
          nc -ll -p 15020 $address -e /tmp/answer &
          until [ -e /tmp/quit ]; do kill -0 $!; sleep 0.2; done
