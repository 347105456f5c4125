apiVersion: apps/v1
kind: Deployment
metadata:
  name: broker
spec:
  # Mosquitto forms no cluster. Two at once would each hear a part of the fleet.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: &labels { app.kubernetes.io/name: edgefleet, app.kubernetes.io/component: broker }
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # The kubelet would make a missing subPath itself, as root, where the server must write.
        - name: await-server
          image: edgefleet-broker
          command: [sh, -c, "until [ -e /data/fleet/broker/mosquitto.conf ]; do sleep 1; done"]
          resources:
            limits: { cpu: 100m, memory: 32Mi }
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: fleet, mountPath: /data, readOnly: true }
      containers:
        - name: broker
          image: edgefleet-broker
          ports:
            - { name: mqtts, containerPort: 8883 }
          livenessProbe:
            tcpSocket: { port: mqtts }
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          readinessProbe:
            tcpSocket: { port: mqtts }
            timeoutSeconds: 10
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { cpu: "1", memory: 1Gi }
          securityContext: *confined
          volumeMounts: # These two folders alone. The signing keys are beside them.
            - { name: fleet, subPath: fleet/broker, mountPath: /data/fleet/broker, readOnly: true }
            - { name: fleet, subPath: fleet/tls, mountPath: /data/fleet/tls, readOnly: true }
      volumes:
        - { name: fleet, persistentVolumeClaim: { claimName: fleet } }
---
apiVersion: v1
kind: Service
metadata:
  name: broker
spec:
  type: LoadBalancer
  selector: { app.kubernetes.io/name: edgefleet, app.kubernetes.io/component: broker }
  ports:
    - { name: mqtts, port: 8883, targetPort: mqtts }
