apiVersion: v1
kind: ServiceAccount
metadata:
  name: takeback
  namespace: takeback
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: takeback
  namespace: takeback-sandboxes
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, get, list, watch]
  # A websocket opens with GET. Newer API servers check `create` as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: takeback
  namespace: takeback-sandboxes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: takeback
subjects:
  - kind: ServiceAccount
    name: takeback
    namespace: takeback
