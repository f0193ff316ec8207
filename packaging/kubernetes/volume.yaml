# One namespace of a target as a volume, through the driver csi-driver-nvmf.
# volume-target.toml is the target's side, and docs/kubernetes.md says what to change.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: orders
spec:
  capacity:
    storage: 100Gi
  # The driver connects once for each pod, and Linux refuses a node's second connection.
  accessModes: [ReadWriteOncePod]
  persistentVolumeReclaimPolicy: Retain
  storageClassName: ""
  claimRef:
    namespace: shop
    name: orders
  csi:
    driver: csi.nvmf.com
    volumeHandle: orders
    fsType: ext4
    volumeAttributes:
      targetTrType: tcp
      targetTrAddr: 192.0.2.10
      targetTrPort: "4420"
      nqn: nqn.2026-12.com.example:orders
      # The namespace's UUID, from `downstack status --json`.
      deviceUUID: 00000000-0000-0000-0000-000000000000
      # The driver cannot see the node's /etc/nvme, so the volume brings its own name.
      hostNqn: nqn.2026-12.com.example:orders-volume
      # Linux wants another ID for each host NQN. Make one with `uuidgen`.
      hostId: 6f1c0e52-8d3b-4a7e-9c45-2b0d7a91e3f8
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: orders
  namespace: shop
spec:
  accessModes: [ReadWriteOncePod]
  storageClassName: ""
  volumeName: orders
  resources:
    requests:
      storage: 100Gi
