# The agent on every node. It talks to no API server, and finds pods by the kubelet's log folders.
# docs/kubernetes.md says what to change.
apiVersion: v1
kind: Namespace
metadata:
  name: downstack
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: downstack-agent
  namespace: downstack
data:
  agent.toml: |
    # The pod's own address, which is reachable within the cluster.
    metrics = "0.0.0.0:9421"

    [[cgroup]]
    pod = "shop/orders-*"
    policy = "auto"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: downstack-agent
  namespace: downstack
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: downstack-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: downstack-agent
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9421"
    spec:
      automountServiceAccountToken: false
      # It reaches a pod's volumes through the pod's processes.
      hostPID: true
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: agent
          image: downstack:0.1.0
          command: [downstack-agent, --config, /etc/downstack/agent.toml]
          securityContext:
            # Only a privileged container is in the node's cgroup namespace.
            privileged: true
            readOnlyRootFilesystem: true
          ports:
            - name: metrics
              containerPort: 9421
          readinessProbe:
            httpGet:
              path: /metrics
              port: metrics
            timeoutSeconds: 10
          resources:
            # The policies' maps are charged here: add 2% of the limits of the pods that have one.
            requests:
              cpu: 100m
              memory: 128Mi
          volumeMounts:
            - name: configuration
              mountPath: /etc/downstack
              readOnly: true
            - name: sockets
              mountPath: /run/downstack
            - name: cgroups
              mountPath: /sys/fs/cgroup
              readOnly: true
            - name: pod-logs
              mountPath: /var/log/pods
              readOnly: true
      volumes:
        - name: configuration
          configMap:
            name: downstack-agent
        - name: sockets
          emptyDir: {}
        - name: cgroups
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
        - name: pod-logs
          hostPath:
            path: /var/log/pods
            type: Directory
