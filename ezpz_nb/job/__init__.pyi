# The public names, for type checkers and for `__init__.py`, which loads each on first use.

from ezpz_nb.job.discovery import find_allocation as find_allocation
from ezpz_nb.job.hosts.hostlist import expand_hostlist as expand_hostlist
from ezpz_nb.job.launch.options import LaunchOptions as LaunchOptions
from ezpz_nb.job.launch.plan import plan_launch as plan_launch
from ezpz_nb.job.queries import get_hostfile_with_fallback as get_hostfile_with_fallback
from ezpz_nb.job.queries import get_nodes_from_hostfile as get_nodes_from_hostfile
from ezpz_nb.job.queries import get_pbs_env as get_pbs_env
from ezpz_nb.job.queries import get_pbs_jobid_from_qstat as get_pbs_jobid_from_qstat
from ezpz_nb.job.queries import get_pbs_launch_cmd as get_pbs_launch_cmd
from ezpz_nb.job.queries import get_pbs_launch_info as get_pbs_launch_info
from ezpz_nb.job.queries import get_pbs_nodefile_from_qstat as get_pbs_nodefile_from_qstat
from ezpz_nb.job.queries import get_running_jobs_from_qstat as get_running_jobs_from_qstat
from ezpz_nb.job.queries import get_scheduler as get_scheduler
from ezpz_nb.job.queries import make_hostfile_from_slurm_env as make_hostfile_from_slurm_env
from ezpz_nb.job.queries import write_hostfile_from_list_of_hosts as write_hostfile_from_list_of_hosts
from ezpz_nb.job.queries import write_localhost_to_hostfile as write_localhost_to_hostfile
