"""Gymnasium's classic-control tasks in JAX: the same equations, limits and rewards, in float32."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete
from jax import Array

from upslope.envs.jax_env import JaxEnv


class State(NamedTuple):
    """The physical state, laid out like the Gymnasium environment's, and the steps taken."""

    physics: Array
    time: Array


class Classic(JaxEnv):
    """A deterministic system with a uniform start and a time limit."""

    entry_point: ClassVar[str]
    """The entry point of the Gymnasium environment that this one ports."""
    time_limit: ClassVar[int]
    start: ClassVar[tuple[tuple[float, ...], tuple[float, ...]]]

    @abstractmethod
    def move(self, physics: Array, action: Array) -> tuple[Array, Any, Any]:
        """The next physical state, the reward, and whether the episode is over."""

    def observe(self, physics: Array) -> Array:
        return physics

    def reset(self, key: Array) -> tuple[State, Array, dict[str, Any]]:
        low, high = np.array(self.start, np.float32)
        physics = jax.random.uniform(key, low.shape, jnp.float32, low, high)
        return State(physics, jnp.int32(0)), self.observe(physics), {}

    def step(
        self, key: Array, state: State, action: Array
    ) -> tuple[State, Array, Any, Any, Array, dict[str, Any]]:
        """Advance by one control interval."""
        physics, reward, terminated = self.move(state.physics, action)
        state = State(physics, state.time + 1)
        return state, self.observe(physics), reward, terminated, state.time >= self.time_limit, {}


def _symmetric(*high: float) -> Box:
    return Box(-np.array(high, np.float32), np.array(high, np.float32))


def _wrap(angle: Array) -> Array:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class CartPole(Classic):
    """Keep a pole upright on a cart (Barto, Sutton and Anderson 1983)."""

    entry_point = "gymnasium.envs.classic_control.cartpole:CartPoleEnv"
    time_limit = 500
    start = (-0.05,) * 4, (0.05,) * 4
    observation_space = _symmetric(4.8, math.inf, math.radians(24), math.inf)
    action_space = Discrete(2)

    def move(self, physics: Array, action: Array) -> tuple[Array, Any, Any]:
        """One Euler step of 0.02 s."""
        _, speed, angle, spin = physics
        pole_mass, mass, half_length = 0.1, 1.1, 0.5
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (
            jnp.where(action == 1, 10.0, -10.0) + pole_mass * half_length * spin**2 * sin
        ) / mass
        spin_rate = (9.8 * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
        acceleration = push - pole_mass * half_length * spin_rate * cos / mass
        physics = physics + 0.02 * jnp.stack([speed, acceleration, spin, spin_rate])
        return physics, 1.0, (abs(physics[0]) > 2.4) | (abs(physics[2]) > math.radians(12))


class Pendulum(Classic):
    """Swing a pendulum up with a weak motor."""

    entry_point = "gymnasium.envs.classic_control.pendulum:PendulumEnv"
    time_limit = 200
    start = (-math.pi, -1.0), (math.pi, 1.0)
    observation_space = _symmetric(1, 1, 8)
    action_space = _symmetric(2)

    def move(self, physics: Array, action: Array) -> tuple[Array, Any, Any]:
        """One semi-implicit Euler step of 0.05 s."""
        angle, spin = physics
        torque = jnp.clip(action[0], -2, 2)
        cost = _wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = jnp.clip(spin + 0.05 * (15 * jnp.sin(angle) + 3 * torque), -8, 8)
        return jnp.stack([angle + 0.05 * spin, spin]), -cost, False

    def observe(self, physics: Array) -> Array:
        """Cosine, sine and angular velocity."""
        return jnp.stack([jnp.cos(physics[0]), jnp.sin(physics[0]), physics[1]])


class Acrobot(Classic):
    """Swing the tip of a double pendulum above a line, by its middle joint (Sutton 1996)."""

    entry_point = "gymnasium.envs.classic_control.acrobot:AcrobotEnv"
    time_limit = 500
    start = (-0.1,) * 4, (0.1,) * 4
    observation_space = _symmetric(1, 1, 1, 1, 4 * math.pi, 9 * math.pi)
    action_space = Discrete(3)

    def move(self, physics: Array, action: Array) -> tuple[Array, Any, Any]:
        """One fourth-order Runge-Kutta step of 0.2 s."""
        torque = action.astype(jnp.float32) - 1
        k1 = self._rates(physics, torque)
        k2 = self._rates(physics + 0.1 * k1, torque)
        k3 = self._rates(physics + 0.1 * k2, torque)
        k4 = self._rates(physics + 0.2 * k3, torque)
        moved = physics + 0.2 / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        fastest = np.array([4 * math.pi, 9 * math.pi], np.float32)
        physics = jnp.concatenate([_wrap(moved[:2]), jnp.clip(moved[2:], -fastest, fastest)])
        above = -jnp.cos(physics[0]) - jnp.cos(physics[0] + physics[1]) > 1
        return physics, jnp.where(above, 0.0, -1.0), above

    def observe(self, physics: Array) -> Array:
        """Cosine and sine of each joint, then both angular velocities."""
        inner, outer, inner_spin, outer_spin = physics
        turns = [f(angle) for angle in (inner, outer) for f in (jnp.cos, jnp.sin)]
        return jnp.stack([*turns, inner_spin, outer_spin])

    @staticmethod
    def _rates(physics: Array, torque: Array) -> Array:
        """The equations of motion for links of unit mass, length and inertia."""
        inner, outer, inner_spin, outer_spin = physics
        sin, cos = jnp.sin(outer), jnp.cos(outer)
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        outer_load = 4.9 * jnp.sin(inner + outer)
        swing = sin * outer_spin * (0.5 * outer_spin + inner_spin)
        inner_load = 14.7 * jnp.sin(inner) + outer_load - swing
        drive = torque + coupling / inertia * inner_load - 0.5 * inner_spin**2 * sin - outer_load
        outer_rate = drive / (1.25 - coupling**2 / inertia)
        inner_rate = -(coupling * outer_rate + inner_load) / inertia
        return jnp.stack([inner_spin, outer_spin, inner_rate, outer_rate])


class MountainCar(Classic):
    """Rock an underpowered car out of a valley (Moore 1990)."""

    entry_point = "gymnasium.envs.classic_control.mountain_car:MountainCarEnv"
    time_limit = 200
    start = (-0.6, 0.0), (-0.4, 0.0)
    observation_space = Box(np.array([-1.2, -0.07], np.float32), np.array([0.6, 0.07], np.float32))
    action_space = Discrete(3)

    def move(self, physics: Array, action: Array) -> tuple[Array, Any, Any]:
        """Push left, coast or push right."""
        physics, arrived = _drive(physics, 0.001 * (action.astype(jnp.float32) - 1), goal=0.5)
        return physics, -1.0, arrived


class MountainCarContinuous(Classic):
    """The mountain car with a throttle that costs, and a prize at the top."""

    entry_point = "gymnasium.envs.classic_control.continuous_mountain_car:Continuous_MountainCarEnv"
    time_limit = 999
    start = MountainCar.start
    observation_space = MountainCar.observation_space
    action_space = _symmetric(1)

    def move(self, physics: Array, action: Array) -> tuple[Array, Any, Any]:
        """Push with the given throttle."""
        physics, arrived = _drive(physics, 0.0015 * jnp.clip(action[0], -1, 1), goal=0.45)
        return physics, jnp.where(arrived, 100.0, 0.0) - 0.1 * action[0] ** 2, arrived


def _drive(physics: Array, push: Array, goal: float) -> tuple[Array, Array]:
    position, speed = physics
    speed = jnp.clip(speed + push - 0.0025 * jnp.cos(3 * position), -0.07, 0.07)
    position = jnp.clip(position + speed, -1.2, 0.6)
    speed = jnp.where((position <= -1.2) & (speed < 0), 0, speed)  # The left wall stops the car.
    return jnp.stack([position, speed]), (position >= goal) & (speed >= 0)


JAX_PORTS: dict[str, Classic] = {
    "Acrobot-v1": Acrobot(),
    "CartPole-v1": CartPole(),
    "MountainCar-v0": MountainCar(),
    "MountainCarContinuous-v0": MountainCarContinuous(),
    "Pendulum-v1": Pendulum(),
}
