# Puts the pods of kubernetes.yaml behind a gateway of the Gateway API Inference Extension.
# It needs the extension's CRDs, a Gateway named inference-gateway, and an endpoint picker for this pool,
# whose Service is plait-epp. The picker's defaults for vLLM suit Plait.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: plait
spec:
  selector:
    matchLabels: {app: plait}
  targetPorts:
    - number: 80
  endpointPickerRef:
    name: plait-epp
    port: {number: 9002}
    failureMode: FailOpen  # without the picker, requests still reach some pod
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: plait
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    - backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: plait}
      timeouts: {request: 600s}  # a gateway's default may cut a long answer
