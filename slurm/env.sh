# Your site's settings. Every script here sources this, and so do the jobs of `codsworth submit`.

# Modules and the Python environment.
# module load cuda/12.8 python/3.12
if [[ -f .venv/bin/activate ]]; then source .venv/bin/activate; fi

# A container to run in: a command that starts one, or pyxis's flags for srun. See docs/clusters.md.
# container=(apptainer exec --nv --bind "$PWD" codsworth.sif)
# container=(--container-image="$PWD/codsworth.sqsh" --container-mounts="$PWD:$PWD" --container-workdir="$PWD")

# NCCL usually finds the fast network by itself. Check with `srun python -m codsworth doctor`.
# export NCCL_SOCKET_IFNAME=ib0 NCCL_DEBUG=INFO

# Compiled kernels are thousands of small files, which belong on each node's own disk.
export TORCHINDUCTOR_CACHE_DIR="${TORCHINDUCTOR_CACHE_DIR:-/tmp/codsworth-$(id -u)/inductor}"
export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-/tmp/codsworth-$(id -u)/triton}"
