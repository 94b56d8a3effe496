"""The commands, in one module for each subject.

Command NAME is the functions `add_NAME_arguments(parser)` and `execute_NAME(arguments)`. The second
imports what is slow, so that `--help` is quick.
"""

SUMMARIES = {
    "init": "write a starter job, with a Python layer and data",
    "run": "train a job on this machine, or as one of several nodes",
    "worker": "be one rank of a job under srun, mpiexec or torchrun",
    "kubernetes": "print the manifests that run a job on Kubernetes",
    "check": "validate and describe a job, and audit its layers",
    "verify": "show that several workers match one on a job",
    "time": "show where a step's time goes, by layer and by phase",
    "draw": "write a picture of a net, with its shapes",
    "web": "show the runs in a folder, with their curves, in a browser",
    "doctor": "check this machine's libraries and devices",
    "evaluate": "score a trained model on test data, with its confusion matrix",
    "predict": "run a trained model on images, arrays or text",
    "export": "write a trained model as ONNX, for Caffe, or in the hub's layout",
    "import": "turn Caffe's solver or net into an editable YAML job",
    "caffe": "Caffe's own tools, such as train and convert_imageset, with their flags",
    "python": "run a script in which `import caffe` works, on one worker or several",
    "serve": "run a coordinator, with an agent for this host",
    "agent": "offer this host's devices to a coordinator",
    "token": "create, list or revoke a coordinator's tokens",
    "user": "set a user's limits and weight, or list what users use",
    "devices": "list a cluster's devices, and who holds them",
    "submit": "upload a job and its code, and queue it",
    "sweep": "queue a search over a job's settings",
    "compare": "rank a sweep's trials, jobs or output folders, with the settings that differ",
    "list": "list a cluster's jobs or sweeps",
    "status": "show what a job or sweep is doing, or why it waits",
    "logs": "print what a job's worker has printed",
    "wait": "wait until a job or sweep has ended",
    "priority": "change the priority of a job that has not ended",
    "cancel": "have jobs or sweeps checkpoint and stop",
    "resume": "queue a job again, from its last checkpoint",
    "download": "make a folder here a job's output folder",
    "delete": "remove a job or sweep that has ended, with its files",
    "schema": "print the job file's JSON Schema, for editors",
    "completion": "print a shell's script for tab completion",
}

_BY_MODULE = {
    "training": "run worker",
    "kubernetes": "kubernetes",
    "diagnostics": "check verify time doctor",
    "models": "draw predict export import",
    "evaluation": "evaluate",
    "daemons": "serve agent",
    "admin": "token user devices",
    "jobs": "submit list status logs wait priority cancel resume download delete",
    "sweeps": "sweep compare",
    "setup": "init schema completion",
    "caffe": "caffe",
    "scripts": "python",
    "web": "web",
}
MODULES = {name: module for module, names in _BY_MODULE.items() for name in names.split()}
