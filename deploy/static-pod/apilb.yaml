# apilb on each node. It goes in /etc/kubernetes/manifests; see docs/each-node.md.
apiVersion: v1
kind: Pod
metadata:
  name: apilb
  namespace: kube-system
  labels:
    app.kubernetes.io/name: apilb
spec:
  hostNetwork: true
  # Backends' names must resolve before the cluster's DNS can.
  dnsPolicy: Default
  priorityClassName: system-node-critical
  priority: 2000001000
  terminationGracePeriodSeconds: 30
  containers:
    - name: apilb
      image: localhost/apilb:0.1.0
      imagePullPolicy: IfNotPresent
      resources:
        requests: { cpu: 25m, memory: 32Mi }
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
        seccompProfile: { type: RuntimeDefault }
      # /livez depends on apilb alone, so apiservers that are down do not get it restarted.
      livenessProbe:
        httpGet: { host: 127.0.0.1, port: 7444, path: /livez }
        timeoutSeconds: 5
      readinessProbe:
        httpGet: { host: 127.0.0.1, port: 7444, path: /readyz }
        periodSeconds: 2
        timeoutSeconds: 5
      volumeMounts:
        # The folder, not the file, so that a file that an editor replaces is still seen.
        - { name: config, mountPath: /etc/apilb, readOnly: true }
        - { name: run, mountPath: /run/apilb }
  volumes:
    - name: config
      hostPath: { path: /etc/apilb, type: Directory }
    - name: run
      emptyDir: {}
