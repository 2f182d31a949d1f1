// Numbers and times as people read them.

const NONE = "–";
const rounded = new Intl.NumberFormat(undefined, { maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat();

export const number = (value) => (value == null ? NONE : rounded.format(value));
export const count = (value) => (value == null ? NONE : whole.format(value));
export const sum = (values) => values.reduce((total, each) => total + each, 0);

export function duration(ms) {
  if (ms == null) return NONE;
  return ms >= 1000 ? `${number(ms / 1000)} s` : `${number(ms)} ms`;
}

export function share(part, total) {
  return total ? `${number((100 * part) / total)}%` : NONE;
}

export function errorsOf({ errors, requests }) {
  return errors ? `${count(errors)} · ${share(errors, requests)}` : "0";
}

export function time(seconds) {
  const date = new Date(seconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? {} : { month: "short", day: "numeric" };
  const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
  return date.toLocaleString(undefined, { ...day, ...clock });
}
