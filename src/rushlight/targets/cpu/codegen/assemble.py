"""Optimises LLVM IR and compiles it to object code, through llvmlite."""

import functools

import llvmlite.binding as llvm

from rushlight.support.platform import abi
from rushlight.targets.cpu.codegen.llvm import Module
from rushlight.targets.cpu.machine import Machine


@functools.cache
def _target_machine(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(
        machine.cpu, machine.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache  # llvmlite never frees one.
def _passes() -> llvm.ModulePassManager:
    """The generators vectorise and hoist, so LLVM has only to put variables in registers."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_aggressive_dce_pass()
    return passes


def assemble(module: Module, machine: Machine) -> bytes:
    target, text = _target_machine(machine), f"{module}{abi.for_the_linker(machine.triple)}"
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
        parsed.triple, parsed.data_layout = machine.triple, str(target.target_data)
        parsed.verify()
        tuning = llvm.create_pipeline_tuning_options()
        _passes().run(parsed, llvm.create_pass_builder(target, tuning))
        return bytes(target.emit_object(parsed))
