/** The base of every error that rlserve throws on purpose. A message says what was found, and what to do. */
export class RlserveError extends Error {
  override name = "RlserveError";
}

/** A policy file is damaged, or is not a policy. */
export class InvalidModelError extends RlserveError {
  override name = "InvalidModelError";
}

/** A policy file or snapshot is whole, but does not fit this runtime or its caller. */
export class IncompatibleModelError extends RlserveError {
  override name = "IncompatibleModelError";
}

/** An argument is wrong, or the policy computed NaN or infinity from it. Nothing was changed. */
export class InputError extends RlserveError {
  override name = "InputError";

  /** @param ids The agents whose rows were at fault. */
  constructor(
    message: string,
    readonly ids: readonly (number | string)[] = [],
  ) {
    super(message);
  }
}

/** A value, cut to fit in a message. */
export function brief(value: unknown): string {
  let text: string;
  try {
    text = typeof value === "string" || typeof value === "object" ? JSON.stringify(value) : String(value);
  } catch {
    text = "an object";
  }
  return text.length <= 60 ? text : `${text.slice(0, 57)}...`;
}

/** A misspelt option would otherwise be ignored. */
export function checkKeys(what: string, value: unknown, known: readonly string[]): void {
  if (!isRecord(value)) throw new InputError(`${what} is ${brief(value)}, but must be an object.`);
  for (const key in value) {
    if (!known.includes(key)) {
      throw new InputError(`${what} has the unknown key ${brief(key)}. Choose from: ${known.join(", ")}.`);
    }
  }
}

export function isRecord(value: unknown): value is Record<string, unknown> {
  if (typeof value !== "object" || value === null) return false;
  return (
    Object.getPrototypeOf(value) === Object.prototype || Object.prototype.toString.call(value) === "[object Object]"
  );
}
