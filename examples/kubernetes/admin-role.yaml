# Optional. With it and cluster-role.yaml, pools become node labels, and quotas become ResourceQuotas.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: towline-admin}
rules:
- {apiGroups: [""], resources: [nodes], verbs: [patch]}
- {apiGroups: [""], resources: [namespaces], verbs: [get, create]}
- {apiGroups: [""], resources: [resourcequotas, limitranges], verbs: [create, patch, delete]}
