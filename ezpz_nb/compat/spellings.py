"""Private names of torch that ezpz_nb only looks for: in attributes, frames and operators."""

# The code in these files runs only while torch compiles.
COMPILER_FILES = ("_dynamo/convert_frame.py", "_inductor/compile_fx.py")
COMPILED_CALL_FILE = "_dynamo/eval_frame.py"
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
SUBMODULES = "_modules"  # the attribute of a module that has its children
BACKWARD_FRAME = "_engine_run_backward"
DDP_COLLECTIVES = ("_broadcast_coalesced", "_rebuild_buckets")
ATTENTION_OPERATORS = (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)
# torch.compile adds names that begin like this to the globals of a function that it compiles.
COMPILERS_GLOBALS = ("__compiled_fn_", "__builtins_dict__", "__import_", "__resume_at_", "___unnamed_scope")
