apiVersion: apps/v1
kind: Deployment
metadata:
  name: takeback
  namespace: takeback
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: takeback
      app.kubernetes.io/component: server
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: takeback
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          # Put your own here. The sandboxes run the same image, which `takeback build` makes.
          image: &image registry.example/takeback:1
          env:
            - name: IMAGE
              value: *image
          args:
            - serve
            - --listen=0.0.0.0:8000
            - --token-file=/etc/takeback/tokens
            - --allowed-host=takeback,takeback.takeback,takeback.takeback.svc,takeback.takeback.svc.cluster.local
            - --sandbox=kubernetes
            - --kubernetes-namespace=takeback-sandboxes
            - --container-tag=$(IMAGE)
            # To save sessions, put --session-store on a volume that all replicas share in its place.
            - --saved-sessions=0
          ports:
            - { name: http, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 3
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            readOnlyRootFilesystem: true
          volumeMounts:
            - { name: tokens, mountPath: /etc/takeback/tokens, subPath: tokens, readOnly: true }
            - { name: scratch, mountPath: /home/takeback, subPath: home }
            - { name: scratch, mountPath: /tmp, subPath: tmp }
      volumes:
        - name: tokens
          secret: { secretName: takeback-tokens }
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: takeback
  namespace: takeback
spec:
  selector:
    app.kubernetes.io/name: takeback
    app.kubernetes.io/component: server
  ports:
    - { name: http, port: 8000, targetPort: http }
  # Any replica serves any handle. This keeps a client's cancellations and approvals with its calls.
  sessionAffinity: ClientIP
