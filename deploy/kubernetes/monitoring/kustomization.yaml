# For the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [pod-monitor.yaml, prometheus-rule.yaml]
labels:
  # What your Prometheus's podMonitorSelector and ruleSelector ask for. kube-prometheus-stack wants its
  # release's name.
  - pairs: {release: kube-prometheus-stack}
