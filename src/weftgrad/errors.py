"""The two families of errors: mistakes in the user's program, and faults in weftgrad itself."""


class WeftgradError(Exception):
    """The user's program asked for something that cannot be done."""


class ShapeError(WeftgradError, ValueError, RuntimeError, IndexError):
    """A wrong shape, axis or index. Handlers written for tinygrad or torch both catch it."""


class ConvolutionError(ShapeError, AssertionError):
    """Shapes that cannot be convolved. tinygrad programs catch these as failed assertions."""


class DTypeError(WeftgradError, TypeError, ValueError, RuntimeError):
    """A dtype that the operation does not take."""


class UnknownDTypeError(DTypeError, AttributeError):
    """A name that is no dtype."""


class DeviceError(WeftgradError, ValueError, RuntimeError):
    """A device that is unknown or unusable, or tensors on different devices."""


class DeviceWarning(UserWarning):
    """A GPU that is passed over, or a family of its kernels that failed the self-test."""


class WaitError(DeviceError, TimeoutError):
    """A device or another process did not answer in time."""


class KernelError(DeviceError):
    """A user's kernel did something that it must not, such as to read outside its buffers."""


class MissingKernelError(WeftgradError, KeyError):
    """A name that no kernel of a module has."""

    __str__ = Exception.__str__


class DistributedError(WeftgradError, RuntimeError):
    """Processes that cannot work together: one has ended, or they ask for different things."""


class GradientError(WeftgradError, RuntimeError):
    """A gradient that cannot be computed."""


class LinAlgError(WeftgradError, ValueError, RuntimeError):
    """A matrix that is singular, or is not positive definite."""


class JitError(WeftgradError, RuntimeError):
    """Something that a jitted function may not do."""


class JitWarning(UserWarning):
    """A jitted function that gives the right results, but is not replayed."""


class FallbackWarning(UserWarning):
    """Operators of a compiled torch program that run in torch, between weftgrad's kernels."""


class FallbackError(WeftgradError, NotImplementedError):
    """The same operators, where the option `fallback` is False."""


class TransformError(WeftgradError, RuntimeError):
    """Something that a function may not do under `vmap`, `grad` or the like."""


class FormatError(WeftgradError, ValueError, RuntimeError):
    """A file that is damaged, or is not in the format that it should be in."""


class ExportError(WeftgradError, ValueError, RuntimeError):
    """A model that cannot be exported as it was asked for."""


class MissingExtraError(WeftgradError, ImportError):
    """An optional library that is not installed."""


class SettingError(WeftgradError, ValueError, KeyError):
    """An unknown setting, or a value that a setting does not take."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class CompilerError(Exception):
    """Malformed IR. Outside a hand-written kernel, this is a bug in weftgrad."""


class EmulationError(CompilerError):
    """The emulator saw a kernel do something that has no defined result on a real device."""
