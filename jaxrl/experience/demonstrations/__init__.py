"""An expert's steps: from arrays, a policy, a Minari dataset or Unity's `.demo` files."""

from jaxrl.experience.demonstrations.steps import Demonstrations, declared
