# Many generators at once, against the pods of pods.yaml. Each prints its result to its log; see docs/loadtest.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: generator
  namespace: apilb-loadtest
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: generator
  namespace: apilb-loadtest
rules:
  - { apiGroups: [""], resources: [pods], verbs: [list] }
  # A WebSocket upgrade is a GET, and one to SPDY a POST. The port-forward scenario needs pods/portforward instead.
  - { apiGroups: [""], resources: [pods/exec], verbs: [get, create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: generator
  namespace: apilb-loadtest
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: generator }
subjects:
  - { kind: ServiceAccount, name: generator, namespace: apilb-loadtest }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: generator
  namespace: apilb-loadtest
data:
  # This server is the Service, which bypasses a load balancer. To test one, put its address here.
  kubeconfig: |
    current-context: job
    clusters: [{name: job, cluster: {server: "https://kubernetes.default.svc", certificate-authority: ca.crt}}]
    users: [{name: job, user: {tokenFile: token}}]
    contexts: [{name: job, context: {cluster: job, user: job, namespace: apilb-loadtest}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: generator
  namespace: apilb-loadtest
spec:
  # The number of generators. Keep these two equal.
  completions: 4
  parallelism: 4
  # A generator that does not pass is not run again, and does not end the others.
  completionMode: Indexed
  backoffLimitPerIndex: 0
  template:
    metadata:
      labels: { app: generator }
    spec:
      restartPolicy: Never
      serviceAccountName: generator
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: generator }
      containers:
        - name: generator
          image: localhost/apilb:0.1.0
          imagePullPolicy: IfNotPresent
          # The load of each generator.
          args: [loadtest, --kubeconfig=/cluster/kubeconfig, --selector=app=target, --streams=25, --ramp=2, --duration=60s, --json]
          resources:
            requests: { cpu: 250m, memory: 64Mi }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: cluster, mountPath: /cluster, readOnly: true }
      volumes:
        - name: cluster
          projected:
            sources:
              - configMap: { name: generator }
              - configMap: { name: kube-root-ca.crt }
              - serviceAccountToken: { path: token }
