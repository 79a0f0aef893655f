"""Private names of torch that ezpz_nb only looks for: in attributes, frames and operators."""

COMPILED_MODULE = "_orig_mod"
COMPILED_CALL = "_compiled_call_impl"
WRAPPED_MODULES = (COMPILED_MODULE, "fsdp_wrapped_module", "checkpoint_wrapped_module")  # suffixes
COMPILER_PACKAGE = "torch._dynamo"
# The code in these files runs only while torch compiles.
COMPILER_FILES = ("_dynamo/convert_frame.py", "_inductor/compile_fx.py")
COMPILED_CALL_FILE = "_dynamo/eval_frame.py"
FSDP_ATTRIBUTES = "__composable_api_state_key"  # a prefix
FSDP_REGISTRY = "__composable_api_registry_key"  # a prefix
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_FRAME = "_engine_run_backward"
DDP_COLLECTIVES = ("_broadcast_coalesced", "_rebuild_buckets")
ATTENTION_OPERATORS = (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)
