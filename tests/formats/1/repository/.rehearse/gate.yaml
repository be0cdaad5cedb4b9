require: [receipt, drift]
signed_receipts: true
signed_drift: true
