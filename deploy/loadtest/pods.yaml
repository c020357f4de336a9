# Pods for `apilb loadtest` to exec into, spread over the nodes; see docs/loadtest.md.
apiVersion: v1
kind: Namespace
metadata:
  name: apilb-loadtest
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: target
  namespace: apilb-loadtest
spec:
  replicas: 3
  selector:
    matchLabels: { app: target }
  template:
    metadata:
      labels: { app: target }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: target }
      containers:
        - name: target
          image: busybox:1.37
          # Exec needs only `cat`. The page is for the port-forward scenario.
          command: [sh, -c, "echo hello >/www/index.html && exec httpd -f -p 8080 -h /www"]
          # There is no limit, since a test would find that one and not the path's.
          resources:
            requests: { cpu: 100m, memory: 128Mi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: www, mountPath: /www }
      volumes:
        - name: www
          emptyDir: {}
