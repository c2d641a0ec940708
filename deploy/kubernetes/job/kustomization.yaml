# One node: a Job with the daemon as a native sidecar. Kubernetes 1.29 or later.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
images:
  # Where you pushed the image from deploy/docker/Dockerfile.
  - name: trainvitals
    newName: registry.example.org/trainvitals
    newTag: 0.2.0
  # Yours, with torch, your script and trainvitals installed.
  - name: trainer
    newName: registry.example.org/trainer
    newTag: "1"
