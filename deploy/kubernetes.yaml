# Serves an image that `openllm build --containerize` made. docs/guides/deploy.md says what the cluster needs, and
# how to make the Secret. The sizes suit a model of about 2 billion weights on CPUs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: openllm
spec:
  # The autoscaler owns the number of replicas.
  selector:
    matchLabels: {app: openllm}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: openllm}
    spec:
      automountServiceAccountToken: false
      # Or the Service below would set variables that begin with OPENLLM_.
      enableServiceLinks: false
      # The preStop pause, the longest request, and some slack.
      terminationGracePeriodSeconds: 330
      securityContext:
        runAsNonRoot: true
        runAsUser: 1034 # The image's user, bentoml.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: openllm
          image: registry.example.com/smollm2-1-7b-instruct-service:v1
          # An idle connection must outlast those that load balancers keep. BentoML's default is 5 s.
          args: [serve, --timeout-keep-alive, "75"]
          ports:
            - {name: http, containerPort: 3000}
          env:
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: openllm, key: api-key}
            - name: METRICS_TOKEN
              valueFrom:
                secretKeyRef: {name: openllm, key: metrics-token}
            - {name: OPENLLM_API_KEY, value: '["$(API_KEY)", "$(METRICS_TOKEN)"]'}
            - {name: OPENLLM_SERVER_TIMEOUT, value: "300"}
            - {name: OPENLLM_KV_CACHE_SIZE, value: 2GiB}
            # Requests queue only once the batch is full, so this decides when the autoscaler sees a load.
            - {name: OPENLLM_MAX_NUM_SEQS, value: "16"}
          resources:
            # Equal, and whole cores: the engine's threads wait for each other, so one that is throttled stalls all.
            # The first start writes a packed copy of the weights. For a GPU, add nvidia.com/gpu to the limits.
            requests: {cpu: "4", memory: 10Gi, ephemeral-storage: 6Gi}
            limits: {cpu: "4", memory: 10Gi, ephemeral-storage: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # The port opens at once, and a probe gets no answer until the model has loaded. This allows 15 minutes.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # Not /livez: /readyz fails only when the engine has, never under load, and the cure is a restart.
          livenessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Time for the pod to leave the Service before SIGTERM, after which running requests finish.
            preStop:
              exec: {command: [sleep, "10"]}
---
apiVersion: v1
kind: Service
metadata:
  name: openllm
spec:
  selector: {app: openllm}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: openllm
spec:
  selector:
    matchLabels: {app: openllm}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization:
        type: Bearer
        credentials: {name: openllm, key: metrics-token}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: openllm
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: openllm}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: openllm_requests_waiting}
        target: {type: AverageValue, averageValue: "4"}
    # An empty queue does not mean idle: without this, pods with full batches would be scaled away.
    - type: Pods
      pods:
        metric: {name: openllm_requests_running}
        target: {type: AverageValue, averageValue: "14"}
  behavior:
    # A new pod takes minutes to be of use.
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 600
