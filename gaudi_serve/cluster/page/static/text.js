// Figures as people read them, and the one way in which text enters the page.

const NOTHING = "–";

export const byId = (id) => document.getElementById(id);

/** Unchanged text is left alone, so that it stays selected and is not announced again. */
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function count(value) {
  if (value === null) return NOTHING;
  const isHuge = value >= 1e7;
  const style = isHuge ? { notation: "compact" } : { maximumFractionDigits: value < 10 ? 1 : 0 };
  return value.toLocaleString("en", style);
}

export function duration(seconds) {
  if (seconds === null) return NOTHING;
  return seconds < 1 ? `${count(seconds * 1000)} ms` : `${count(seconds)} s`;
}

export const percent = (fraction) => `${count(fraction * 100)}%`;
