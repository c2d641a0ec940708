apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  # The run takes this name.
  name: train
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &node
        metadata:
          labels:
            # The PodMonitor selects by this.
            trainvitals/scrape: "true"
        spec:
          # Nothing here talks to the API, or wants a variable for each Service.
          automountServiceAccountToken: false
          enableServiceLinks: false
          # The daemon tells a stopped rank from a slow one by its entry in /proc.
          shareProcessNamespace: true
          securityContext:
            # One user for both containers, so the socket and the rings stay private to it.
            runAsUser: 1000
            runAsGroup: 1000
            runAsNonRoot: true
            # Lets that user write to the volumes and read the keys.
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          initContainers:
            - name: trainvitals
              image: trainvitals
              # A native sidecar: it starts before the trainer, and is stopped after it.
              restartPolicy: Always
              args:
                - daemon
                - --endpoint=ipc:///run/trainvitals/daemon.sock
                - --archive=/var/lib/trainvitals
                # In an IPv6 cluster, put the address in brackets.
                - --metrics=$(POD_IP):9877
                - --upstream=tcp://trainvitals-root:9878
                - --keys=/etc/trainvitals/keys
              env:
                - name: POD_IP
                  valueFrom: {fieldRef: {fieldPath: status.podIP}}
              ports:
                # The PodMonitor finds it by this name.
                - {name: vitals, containerPort: 9877}
              # No startup or readiness probe, which would hold up training.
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
          containers:
            # The operator looks for this name.
            - name: pytorch
              image: trainer
              # The operator gives torchrun its nodes and ranks in PET_ variables.
              command: [torchrun, train.py]
              env:
                - {name: TRAINVITALS, value: "1"}
                # Named, since the socket may not be there yet when the trainer starts.
                - {name: TRAINVITALS_ENDPOINT, value: "ipc:///run/trainvitals/daemon.sock"}
                # torch wants a name for a user that the image does not know.
                - {name: USER, value: trainer}
              resources:
                limits: {nvidia.com/gpu: 8}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: socket, mountPath: /run/trainvitals}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            # In memory, since each rank's ring of 4 MB lies beside the socket.
            - name: socket
              emptyDir: {medium: Memory, sizeLimit: 256Mi}
            # NCCL and data loaders need more than a container's 64 MB.
            - name: shm
              emptyDir: {medium: Memory}
            # Only the backlog and this node's part. The root has the whole archive.
            - name: archive
              emptyDir: {}
            - name: keys
              secret:
                secretName: trainvitals-keys
                defaultMode: 0440
                # A node never sees the root's secret.
                items:
                  - {key: root.key, path: root.key}
                  - {key: node.key_secret, path: node.key_secret}
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *node
