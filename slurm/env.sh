# Your site's settings. Every script here sources this, and so do the jobs of `codsworth submit`.

# Modules and the Python environment.
# module load cuda/12.8 python/3.12
if [[ -f .venv/bin/activate ]]; then source .venv/bin/activate; fi

# A container to run in: a command that starts one, or pyxis's flags for srun. See docs/clusters.md.
# container=(apptainer exec --nv --bind "$PWD" codsworth.sif)
# container=(--container-image="$PWD/codsworth.sqsh" --container-mounts="$PWD:$PWD" --container-workdir="$PWD")

# Without these two, pyxis gives an image that is not NVIDIA's no GPU. A job still sees only those that it was granted.
if [[ -n ${SLURM_JOB_GPUS:-} || -d /proc/driver/nvidia ]]; then gpus=all; else gpus=void; fi
export NVIDIA_VISIBLE_DEVICES=${NVIDIA_VISIBLE_DEVICES:-$gpus}
export NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}

# InfiniBand locks memory, and a job inherits the login node's limit on that.
ulimit -l hard

# `srun python -m codsworth doctor` says which network NCCL uses. Without InfiniBand, name the fastest interface.
# export NCCL_SOCKET_IFNAME=eth1 NCCL_DEBUG=INFO

# Compiled kernels are thousands of small files, which belong on each node's own disk.
export TORCHINDUCTOR_CACHE_DIR="${TORCHINDUCTOR_CACHE_DIR:-/tmp/codsworth-$(id -u)/inductor}"
export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-/tmp/codsworth-$(id -u)/triton}"
