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
          mkdir -p /tmp/www/cgi-bin
          cd /tmp/www
          cat >cgi-bin/quit <<'CGI'
          #!/bin/sh
          if [ "$REQUEST_METHOD" = POST ]; then
            printf 'HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n'
            touch /tmp/quit
          else
            printf 'HTTP/1.0 405 Method Not Allowed\r\nContent-Length: 0\r\n\r\n'
          fi
          CGI
          chmod +x cgi-bin/quit
          # httpd runs programs only under /cgi-bin, so it proxies to itself.
          echo 'P:/quitquitquit:127.0.0.1:15020/cgi-bin/quit' >/tmp/httpd.conf
          httpd -p 127.0.0.1:15020 -c /tmp/httpd.conf
          until [ -e /tmp/quit ]; do sleep 0.2; done
