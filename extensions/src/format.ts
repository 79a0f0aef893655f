/** Numbers as text. Sizes and times read as they do in `%ezpz_cluster status`. */

export function bytes(size: number): string {
  if (size >= 1e12) {
    return `${(size / 1e12).toFixed(1)} TB`;
  }
  return size >= 1e9 ? `${(size / 1e9).toFixed(1)} GB` : `${(size / 1e6).toFixed(0)} MB`;
}

export function clock(seconds: number): string {
  const whole = Math.max(0, Math.floor(seconds));
  const twoDigits = (value: number) => String(value).padStart(2, '0');
  return `${Math.floor(whole / 3600)}:${twoDigits(Math.floor(whole / 60) % 60)}:${twoDigits(whole % 60)}`;
}

export function count(amount: number, noun = ''): string {
  return `${amount.toLocaleString('en')} ${noun}${noun && amount !== 1 ? 's' : ''}`.trim();
}

/** With the date, unless it is today's. */
export function timeOfDay(when: Date): string {
  const isToday = when.toDateString() === new Date().toDateString();
  return isToday ? when.toLocaleTimeString() : when.toLocaleString();
}
