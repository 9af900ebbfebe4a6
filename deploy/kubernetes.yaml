# Push the image where your cluster can pull it, and set `image` and MODEL_ID.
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
        seccompProfile: {type: RuntimeDefault}
        sysctls:
          - {name: net.ipv4.ip_unprivileged_port_start, value: "80"}
      containers:
        - name: plait
          image: plait:cuda
          env:
            - {name: MODEL_ID, value: ibm-granite/granite-4.0-h-tiny}
            # Requests queue only once the batch is full, and the autoscaler watches the queue.
            - {name: MAX_BATCH_SIZE, value: "64"}
            - {name: MAX_CONCURRENT_REQUESTS, value: "256"}
            - {name: JSON_OUTPUT, value: "true"}
          envFrom:
            - secretRef: {name: plait, optional: true}  # API_KEY, HF_TOKEN
          ports:
            - {name: http, containerPort: 80}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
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
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: data, emptyDir: {}}  # a shared claim spares each new pod the download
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
