# One namespace of a target as a volume, through the driver csi-driver-nvmf.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: orders
spec:
  capacity:
    storage: 100Gi
  accessModes: [ReadWriteOnce]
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
      nqn: nqn.2026-12.com.example:disks
      # The namespace's name in /dev/disk/by-id, after "nvme-". `downstack status --json` has the UUID.
      deviceID: uuid.00000000-0000-0000-0000-000000000000
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: orders
  namespace: shop
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: ""
  volumeName: orders
  resources:
    requests:
      storage: 100Gi
