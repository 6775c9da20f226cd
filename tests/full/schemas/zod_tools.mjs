// Prints the same tools as zod 4 describes them, and as zod 3 does with zod-to-json-schema.
import { z as z3 } from "zod/v3";
import { z as z4 } from "zod/v4";
import { zodToJsonSchema } from "zod-to-json-schema";

function types(z) {
  const tree = z.object({ name: z.string(), children: z.array(z.lazy(() => tree)) });
  const shared = z.object({ x: z.number().int(), y: z.number().int() });
  return {
    email: z.string().email(),
    uuid: z.string().uuid(),
    url: z.string().url(),
    moment: z.string().datetime({ offset: true }),
    duration: z.string().duration(),
    emoji: z.string().emoji(),
    base64: z.string().base64(),
    affixes: z.string().startsWith("a.").endsWith(".z").includes("-"),
    password: z.string().regex(/^(?=.*[A-Z])(?=.*\d).{8,}$/),
    integer: z.number().int().positive(),
    steps: z.number().multipleOf(0.01),
    record: z.record(z.enum(["a", "b"]), z.number()),
    keys: z.record(z.string().min(2), z.any()),
    tuple: z.tuple([z.string(), z.number()]).rest(z.boolean()),
    discriminated: z.discriminatedUnion("kind", [
      z.object({ kind: z.literal("cat") }),
      z.object({ kind: z.literal("dog"), age: z.number().nullish() }),
    ]),
    intersection: z.intersection(shared, z.object({ label: z.string() })),
    repeated: z.object({ from: shared, to: shared }),
    never: z.never().optional(),
    tree,
  };
}

const described = (z, version, describe) =>
  Object.entries(types(z)).map(([name, value]) => [`${name}_${version}`, describe(z.object({ value }))]);
const tools = [...described(z3, 3, zodToJsonSchema), ...described(z4, 4, z4.toJSONSchema)];
console.log(JSON.stringify(Object.fromEntries(tools)));
