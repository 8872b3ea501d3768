import subprocess
import sys

ALL = ["throughput", "learning", "ranks", "tricks", "memory", "saving", "prepare", "loader", "evaluation"]
ALL += ["packing", "growth_runs", "growth_data", "sampling", "sharding", "search", "bucket"]

for name in sys.argv[1:] or ALL:
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"bench.{name}"], check=True)
