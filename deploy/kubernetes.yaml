# Push the image where your cluster can pull it, and set `image`, MODEL_ID and the claim's storage class.
# The claim keeps the model and the compiled kernels, so only the first pod waits for them.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: plait-data
spec:
  # storageClassName: one that pods on several nodes can mount, such as NFS, EFS, Filestore or Azure Files
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: plait
spec:  # the autoscaler below sets the replicas
  selector:
    matchLabels: {app: plait}
  template:
    metadata:
      labels: {app: plait}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "80"
    spec:
      terminationGracePeriodSeconds: 105  # the pause below, --graceful-termination-timeout, and the exit
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
        sysctls:
          - {name: net.ipv4.ip_unprivileged_port_start, value: "80"}
      initContainers:
        - name: download  # here no probe limits its time
          image: &image plait:cuda
          command: [plait, download]
          args: &args []  # flags of `plait serve` or `vllm serve`, for both containers
          env: &env
            - {name: MODEL_ID, value: ibm-granite/granite-4.0-h-tiny}
            # Requests queue only once the batch is full, and the autoscaler watches the queue.
            - {name: MAX_BATCH_SIZE, value: "64"}
            - {name: MAX_CONCURRENT_REQUESTS, value: "256"}
            - {name: JSON_OUTPUT, value: "true"}
          envFrom: &secrets
            - secretRef: {name: plait, optional: true}  # API_KEY, HF_TOKEN
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: plait
          image: *image
          args: *args
          env: *env
          envFrom: *secrets
          ports:
            - {name: http, containerPort: 80}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          securityContext: *confined
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 6
            failureThreshold: 1
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # until the service has stopped sending requests here
              exec: {command: [sleep, "5"]}
          volumeMounts: *mounts
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: plait-data}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: plait
spec:
  selector: {app: plait}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# Nodes that are drained give up one replica at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: plait
spec:
  selector:
    matchLabels: {app: plait}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # or a pod that cannot start would hold its node
---
# It needs an adapter, such as prometheus-adapter, that offers tgi_queue_size as a metric of pods.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: plait
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: plait}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: tgi_queue_size}
        target: {type: AverageValue, averageValue: "8"}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}
