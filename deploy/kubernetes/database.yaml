# One PostgreSQL, without failover. If you have a managed one, name it in server.yaml instead.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: database
spec:
  serviceName: database
  selector:
    matchLabels: &labels { app.kubernetes.io/name: edgefleet, app.kubernetes.io/component: database }
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: database
          image: postgres:15.20-bookworm
          args: [postgres, -c, max_connections=250] # 60 for each of up to four replicas.
          env:
            - { name: PGDATA, value: /var/lib/postgresql/data/fleet } # The volume's root is root's.
            - { name: POSTGRES_USER, value: fleet }
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: { name: database, key: password }
          ports:
            - { name: postgresql, containerPort: 5432 }
          startupProbe: # Ten minutes, for recovery after a crash.
            # By TCP, because while the image makes the database it listens on a socket alone.
            exec: &ready
              command: [pg_isready, --host=127.0.0.1, --username=fleet]
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            exec: *ready
            timeoutSeconds: 10
            failureThreshold: 12
          readinessProbe:
            exec: *ready
            timeoutSeconds: 10
          resources:
            requests: { cpu: 500m, memory: 1Gi }
            limits: { cpu: "2", memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/postgresql/data }
            - { name: socket, mountPath: /var/run/postgresql }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: socket, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 256Mi } }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: database
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: edgefleet, app.kubernetes.io/component: database }
  ports:
    - { name: postgresql, port: 5432, targetPort: postgresql }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: database
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: edgefleet, app.kubernetes.io/component: database }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: edgefleet, app.kubernetes.io/component: server }
      ports:
        - port: postgresql
