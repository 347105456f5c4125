apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fleet
spec:
  accessModes: [ReadWriteMany] # The replicas and the broker share it.
  resources:
    requests: { storage: 50Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  replicas: 2
  # A new version migrates the database as it starts, so no old one may run beside it.
  strategy: { type: Recreate }
  selector:
    matchLabels: &labels { app.kubernetes.io/name: edgefleet, app.kubernetes.io/component: server }
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # Or each start would open the keys to the group.
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: *labels }
      containers:
        - name: server
          image: edgefleet-server
          args:
            - server
            - --data=/data/fleet
            - --replicas
            - --bind=0.0.0.0
            - --address=$(ENROLMENT_HOST)
            - --database=postgresql://fleet@database/fleet
            - --broker=mqtts://broker:8883
            - --device-broker=mqtts://$(BROKER_HOST):8883
            - --device-enrolment=https://$(ENROLMENT_HOST):8401
          envFrom:
            - configMapRef: { name: hosts }
          env:
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: { name: database, key: password }
            - name: EDGEFLEET_PASSPHRASE
              valueFrom:
                secretKeyRef: { name: server, key: passphrase }
          ports:
            - { name: api, containerPort: 8400 }
            - { name: enrolment, containerPort: 8401 }
          startupProbe: # Ten minutes, for a migration.
            httpGet: { path: /livez, port: api, scheme: HTTPS }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /livez, port: api, scheme: HTTPS }
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /healthz, port: api, scheme: HTTPS }
            timeoutSeconds: 10
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { cpu: "2", memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: fleet, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: fleet, persistentVolumeClaim: { claimName: fleet } }
        - { name: tmp, emptyDir: {} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: server
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: edgefleet, app.kubernetes.io/component: server }
---
apiVersion: v1
kind: Service
metadata:
  name: server
spec:
  selector: { app.kubernetes.io/name: edgefleet, app.kubernetes.io/component: server }
  ports:
    - { name: api, port: 8400, targetPort: api }
---
apiVersion: v1
kind: Service
metadata:
  name: enrolment
spec:
  type: LoadBalancer
  selector: { app.kubernetes.io/name: edgefleet, app.kubernetes.io/component: server }
  ports:
    - { name: enrolment, port: 8401, targetPort: enrolment }
