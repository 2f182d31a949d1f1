"""SageMaker's script contract. The other SageMaker families build on this one."""

from .contract import ScriptContract

CONTRACT = ScriptContract()
