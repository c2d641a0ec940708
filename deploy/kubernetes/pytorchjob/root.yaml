# It merges the nodes' steps, raises the incidents and writes the archive. One serves many jobs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trainvitals-root
spec:
  # Two would each hear only some of the nodes. The nodes' backlogs bridge a restart.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: trainvitals-root}
  template:
    metadata:
      labels:
        # The PodMonitor selects by this.
        trainvitals/scrape: "true"
        app.kubernetes.io/name: trainvitals-root
    spec:
      # Nothing here talks to the API, or wants a variable for each Service.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        # The image's own user.
        runAsUser: 10001
        runAsGroup: 10001
        runAsNonRoot: true
        # Lets that user write to the volumes and read the keys.
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainvitals
          image: trainvitals
          args:
            - daemon
            - --endpoint=ipc:///run/trainvitals/daemon.sock
            - --archive=/var/lib/trainvitals
            # In an IPv6 cluster, put the address in brackets.
            - --metrics=$(POD_IP):9877
            - --listen=tcp://$(POD_IP):9878
            - --keys=/etc/trainvitals/keys
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            # The PodMonitor finds it by this name.
            - {name: vitals, containerPort: 9877}
            - {name: nodes, containerPort: 9878}
          livenessProbe:
            httpGet: {path: /healthz, port: vitals}
            # Two minutes, for a slow start or a busy node.
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            # No CPU limit: a throttled daemon falls behind its ranks.
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/trainvitals}
            - {name: archive, mountPath: /var/lib/trainvitals}
            - {name: keys, mountPath: /etc/trainvitals/keys, readOnly: true}
      volumes:
        # No trainer uses it, but `trainvitals set` and `doctor` do.
        - name: socket
          emptyDir: {}
        - name: archive
          persistentVolumeClaim: {claimName: trainvitals-root}
        - name: keys
          secret:
            secretName: trainvitals-keys
            defaultMode: 0440
            # It accepts each public key that it is given.
            items:
              - {key: root.key_secret, path: root.key_secret}
              - {key: node.key, path: node.key}
---
apiVersion: v1
kind: Service
metadata:
  name: trainvitals-root
spec:
  selector: {app.kubernetes.io/name: trainvitals-root}
  ports:
    - {name: nodes, port: 9878, targetPort: nodes}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: trainvitals-root
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
