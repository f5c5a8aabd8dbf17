# The server may run commands in any pod of the sandboxes' namespace, and mount any Secret there.
# So that namespace holds sandboxes and nothing else.
apiVersion: v1
kind: Namespace
metadata:
  name: takeback
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: Namespace
metadata:
  name: takeback-sandboxes
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# The one limit on sandboxes that holds across all replicas and grants.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: sandboxes
  namespace: takeback-sandboxes
spec:
  hard:
    pods: "200"
