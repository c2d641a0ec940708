# A daemon on each node for all its jobs. hostPath and hostPID need a namespace at the privileged level.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The Job shows how a trainer uses it.
resources: [daemonset.yaml, job.yaml]
images:
  # Where you pushed the image from deploy/docker/Dockerfile.
  - name: trainvitals
    newName: registry.example.org/trainvitals
    newTag: 0.2.0
  # Yours, with torch, your script and trainvitals installed.
  - name: trainer
    newName: registry.example.org/trainer
    newTag: "1"
