# Each key is a flag of `kvboost serve`.
model: HuggingFaceTB/SmolLM2-360M-Instruct
host: 0.0.0.0
port: 8000
disk-cache-dir: /var/lib/kvboost/kv
max-disk-bytes: 50GB
drain-seconds: 60
