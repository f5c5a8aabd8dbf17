# Sandboxes need no network: what the allow-list lets through leaves from the server.
# Without this policy, and a network plugin that enforces it, a cell can go round the allow-list.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: no-network
  namespace: takeback-sandboxes
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
