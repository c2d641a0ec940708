apiVersion: batch/v1
kind: Job
metadata:
  name: train-on-node
spec:
  template:
    spec:
      restartPolicy: Never
      # Nothing here talks to the API, or wants a variable for each Service.
      automountServiceAccountToken: false
      enableServiceLinks: false
      # So that the daemon knows its ranks in /proc. Without it, a hang takes 5 minutes to be raised.
      hostPID: true
      securityContext:
        # Any user will do.
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        # The daemon's group, which may use its socket.
        supplementalGroups: [10001]
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: trainer
          command: [torchrun, --standalone, train.py]
          env:
            - {name: TRAINVITALS, value: "1"}
            # Named, since the socket may not be there yet when the trainer starts.
            - {name: TRAINVITALS_ENDPOINT, value: "ipc:///run/trainvitals/daemon.sock"}
            # A pod that replaces a failed one adds an attempt to the same run.
            - name: TRAINVITALS_RUN
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            # torchrun's --nproc-per-node, one rank for each GPU.
            - {name: PET_NPROC_PER_NODE, value: "8"}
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
        # Made if it is missing, so that a node without the daemon still trains.
        - name: socket
          hostPath: {path: /run/trainvitals, type: DirectoryOrCreate}
        # NCCL and data loaders need more than a container's 64 MB.
        - name: shm
          emptyDir: {medium: Memory}
