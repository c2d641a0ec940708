apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: trainvitals
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: trainvitals}
  template:
    metadata:
      labels:
        # The PodMonitor selects by this.
        trainvitals/scrape: "true"
        app.kubernetes.io/name: trainvitals
    spec:
      # Nothing here talks to the API, or wants a variable for each Service.
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The daemon tells a stopped rank from a slow one by its entry in /proc.
      hostPID: true
      tolerations:
        # The usual taint of GPU nodes.
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        # The image's own user. Trainers join its group.
        runAsUser: 10001
        runAsGroup: 10001
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes host folders for root. Sticky, so that no trainer can remove another's ring.
        - name: folders
          image: trainvitals
          command:
            - sh
            - -ec
            - |
              chown 10001:10001 /run/trainvitals /var/lib/trainvitals
              chmod 3770 /run/trainvitals
              chmod 0750 /var/lib/trainvitals
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # To give the folders away, and then to set their modes.
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
          volumeMounts:
            - {name: socket, mountPath: /run/trainvitals}
            - {name: archive, mountPath: /var/lib/trainvitals}
      containers:
        - name: trainvitals
          image: trainvitals
          args:
            - daemon
            - --endpoint=ipc:///run/trainvitals/daemon.sock
            - --archive=/var/lib/trainvitals
            # In an IPv6 cluster, put the address in brackets.
            - --metrics=$(POD_IP):9877
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # Trainers are other users. Each can touch only their own runs.
            - {name: TRAINVITALS_SHARED, value: "1"}
            # The archive is on the node's own disk.
            - {name: TRAINVITALS_RETENTION_DAYS, value: "30"}
          ports:
            # The PodMonitor finds it by this name.
            - {name: vitals, containerPort: 9877}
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
      volumes:
        - name: socket
          hostPath: {path: /run/trainvitals, type: DirectoryOrCreate}
        - name: archive
          hostPath: {path: /var/lib/trainvitals, type: DirectoryOrCreate}
