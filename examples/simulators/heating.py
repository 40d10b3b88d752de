"""An office's heat pump, which is switched on or off and given a supply temperature each hour."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

WEEK, WEEKS = 168, 52
COMFORT = 19.0
"""Degrees Celsius below which an occupied room is too cold."""


def _two_years():
    """Hourly outdoor temperatures, prices in euros per MWh, and whether the office is occupied."""
    generator, time = np.random.default_rng(7), np.arange((2 * WEEKS + 1) * WEEK)
    hour, weekday = time % 24, time // 24 % 7
    drift, market = np.zeros((2, len(time)))
    for i in time[1:]:
        drift[i] = 0.985 * drift[i - 1] + generator.normal(0, 0.5)
        market[i] = 0.97 * market[i - 1] + generator.normal(0, 0.05)
    season, day = np.cos(2 * np.pi * (time - 400) / 8760), np.cos(2 * np.pi * (hour - 3) / 24)
    is_peak = np.isin(hour, [7, 8, 9, 10, 16, 17, 18, 19])
    tariff = np.where(hour < 6, 90, np.where(is_peak, 380, 200))
    occupied = (weekday < 5) & (hour >= 8) & (hour < 18)
    return 5 - 6 * season - 3 * day + drift, tariff * np.exp(market), occupied


OUTDOOR, PRICE, OCCUPIED = _two_years()


class Heating(gym.Env):
    """A week of the "train" year or of the "test" one. Cold hours cost a `penalty` in euros."""

    def __init__(self, period="train", penalty=5.0):
        self.period, self.penalty = period, penalty
        self.observation_space = spaces.Dict(
            room=spaces.Box(-20, 60, (1,)),
            wall=spaces.Box(-20, 60, (1,)),
            outdoor=spaces.Box(-40, 50, (1,)),
            price=spaces.Box(0, 3000, (6,)),
            hours_to_occupied=spaces.Box(0, 72, (1,)),
            hour=spaces.Discrete(24),
            was_on=spaces.Discrete(2),
        )
        self.action_space = spaces.Dict(on=spaces.Discrete(2), supply=spaces.Box(30, 55, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        year = ["train", "test"].index((options or {}).get("period", self.period))
        self.row = WEEK * (WEEKS * year + self.np_random.integers(WEEKS))
        self.totals = {"euros": 0.0, "cold_hours": 0}
        self.room, self.wall, self.was_on = 19.0, 18.5, 0
        return self._observe(), {}

    def step(self, action):
        on, supply, outdoor = int(action["on"]), float(action["supply"][0]), OUTDOOR[self.row]
        efficiency, kwh = np.clip(0.45 * (supply + 273) / max(supply - outdoor, 15), 1, 6), 0.0
        for _ in range(4):
            heat, to_wall = on * 1.3 * max(supply - self.room, 0), 3 * (self.room - self.wall)
            lost = to_wall + 0.35 * (self.room - outdoor)
            self.room += (heat + 2 * OCCUPIED[self.row] - lost) / 20
            self.wall += (to_wall - 0.2 * (self.wall - outdoor)) / 160
            kwh += (heat / efficiency + 0.3 * on) / 4
        euros = kwh * PRICE[self.row] / 1000 + 0.05 * (on > self.was_on)
        self.row, self.was_on = self.row + 1, on
        short = max(COMFORT - self.room, 0) * OCCUPIED[self.row]
        self.totals["euros"] += euros
        self.totals["cold_hours"] += int(short > 0)
        reward = -float(euros + self.penalty * (short + 0.2 * (short > 0)))
        info = {"cost": float(short > 0), **self.totals}
        return self._observe(), reward, False, bool(self.row % WEEK == 0), info

    def _observe(self):
        readings = {
            "room": [self.room],
            "wall": [self.wall],
            "outdoor": [OUTDOOR[self.row]],
            "price": PRICE[self.row + np.array([0, 1, 2, 4, 6, 8])],
            "hours_to_occupied": [np.argmax(OCCUPIED[self.row : self.row + 72])],
        }
        boxes = {name: np.array(x, np.float32) for name, x in readings.items()}
        return boxes | {"hour": self.row % 24, "was_on": self.was_on}


def thermostat(obs):
    """A heating curve, with a night setback and four hours of preheating."""
    soon = obs["hours_to_occupied"][0] <= 4
    on = obs["room"][0] < (20.5 if soon else 16) or (soon and obs["wall"][0] < 20)
    return {"on": int(on), "supply": np.clip(36 - 0.8 * obs["outdoor"], 30, 55)}
