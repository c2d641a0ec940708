# Several nodes: a PyTorchJob of Kubeflow's Training Operator, whose sidecars forward to a root daemon.
# First run `trainvitals keygen keys` in this folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [root.yaml, pytorchjob.yaml]
secretGenerator:
  - name: trainvitals-keys
    files: [keys/root.key, keys/root.key_secret, keys/node.key, keys/node.key_secret]
    options:
      # kustomize would not carry a hashed name into the PyTorchJob.
      disableNameSuffixHash: true
images:
  # Where you pushed the image from deploy/docker/Dockerfile.
  - name: trainvitals
    newName: registry.example.org/trainvitals
    newTag: 0.2.0
  # Yours, with torch, your script and trainvitals installed.
  - name: trainer
    newName: registry.example.org/trainer
    newTag: "1"
