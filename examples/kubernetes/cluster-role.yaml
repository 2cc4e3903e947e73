# Optional. With it Towline shows nodes and what is free, matches GPU types loosely, finds InfiniBand devices, and uses
# gpuctl's priority classes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: towline}
rules:
- {apiGroups: [""], resources: [nodes, pods], verbs: [list]}
- {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list]}
