"""A stand-in for PBS's qstat, with the two formats that it prints."""

import getpass
import json


def job(hosts="a/0*64+b/0*64+b/1", state="R", owner=None):
    return {
        "Job_Owner": f"{owner or getpass.getuser()}@login",
        "job_state": state,
        "exec_host": hosts,
        "Resource_List": {"walltime": "30:00:00"},
        "resources_used": {"walltime": "01:00:00"},
    }


def install(site, jobs, json_text=None):
    lines = []
    for job_id, record in jobs.items():
        lines.append(f"Job Id: {job_id}")
        for name, value in record.items():
            if isinstance(value, dict):
                lines += [f"    {name}.{key} = {text}" for key, text in value.items()]
            else:
                lines.append(f"    {name} = {value[:9]}")
                if value[9:]:  # qstat wraps a long value onto a line that starts with a tab
                    lines.append(f"\t{value[9:]}")
    as_json = site.file("qstat.json", json_text or json.dumps({"pbs_server": "pbs", "Jobs": jobs}))
    as_text = site.file("qstat.txt", "\n".join(lines) + "\n")
    site.program("qstat", f'case "$*" in *json*) cat {as_json};; *) cat {as_text};; esac')
