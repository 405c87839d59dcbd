# A Mooncake Store for the sidecars to share over TCP, as the tier mooncake://mooncake-master:50051.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mooncake-master
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mooncake-master
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mooncake-master
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: master
          image: kvsidecar-mooncake
          imagePullPolicy: IfNotPresent
          command: [mooncake_master]
          args: [--rpc_port=50051]
          ports:
            - {name: rpc, containerPort: 50051}
          readinessProbe:
            tcpSocket: {port: rpc}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
---
apiVersion: v1
kind: Service
metadata:
  name: mooncake-master
spec:
  selector:
    app.kubernetes.io/name: mooncake-master
  ports:
    - {name: rpc, port: 50051, targetPort: rpc}
---
# It has no password, and what it holds is as private as the prompts.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mooncake-master
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: mooncake-master
  ingress:
    - from:
        - podSelector:
            matchLabels: {kvsidecar: sidecar}
        - podSelector:
            matchLabels: {app.kubernetes.io/name: mooncake-memory}
---
# Each replica gives its memory to the store.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mooncake-memory
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mooncake-memory
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mooncake-memory
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: memory
          image: kvsidecar-mooncake
          imagePullPolicy: IfNotPresent
          command: [mooncake_client]
          args:
            - --host=$(POD_IP)
            - --master_server_address=mooncake-master:50051
            - --metadata_server=P2PHANDSHAKE
            - --global_segment_size=32GB
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          resources:
            requests: {cpu: "1", memory: 34Gi}
            limits: {memory: 34Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
---
# It has no password, and what it holds is as private as the prompts.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mooncake-memory
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: mooncake-memory
  ingress:
    - from:
        - podSelector:
            matchLabels: {kvsidecar: sidecar}
        - podSelector:
            matchLabels: {app.kubernetes.io/name: mooncake-master}
