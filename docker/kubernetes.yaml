# Two data workers. Set the image and data.sources, then:
#
#   kubectl create secret generic streampack-token --from-literal=token=$(openssl rand -hex 32)
#   kubectl apply -f docker/kubernetes.yaml
#
# Each worker has a name of its own, since trainers route by lane and fail over themselves:
#
#   service:
#     urls: [http://streampack-0.streampack:8750, http://streampack-1.streampack:8750]
apiVersion: v1
kind: ConfigMap
metadata:
  name: streampack
data:
  config.yaml: |
    data:
      sources: s3://my-bucket/shards
      lanes: 8
    packing:
      max_input_seq_length: 4096
    storage:
      cache_size: 20GB
---
apiVersion: v1
kind: Service
metadata:
  name: streampack
spec:
  clusterIP: None
  selector: {app: streampack}
  ports:
    - {name: http, port: 8750}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: streampack
spec:
  serviceName: streampack
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: streampack}
  template:
    metadata:
      labels: {app: streampack}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8750"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30 # more than --drain-timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: streampack}
      containers:
        - name: worker
          image: registry.example.com/streampack-worker:0.2.0
          args: [streampack, serve, /etc/streampack/config.yaml, --host, 0.0.0.0, --token-file, /run/token/token]
          ports:
            - {name: http, containerPort: 8750}
          envFrom: # such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
            - secretRef: {name: streampack-storage, optional: true}
          resources:
            requests: {cpu: "1", memory: 1Gi, ephemeral-storage: 24Gi}
            limits: {cpu: "2", memory: 2Gi, ephemeral-storage: 24Gi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/streampack, readOnly: true}
            - {name: token, mountPath: /run/token, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: streampack}}
        - {name: token, secret: {secretName: streampack-token}}
        - {name: scratch, emptyDir: {sizeLimit: 24Gi}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: streampack
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: streampack}
